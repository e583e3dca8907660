"""An independent oracle: torch's own Adam and clip, on float64 copies."""

import torch


def gradient(param):
    main = getattr(param, "main_grad", None)
    return param.grad if main is None else main


def master_of(param, state):
    """The fp32 master that a state holds, worked out without the package's code."""
    if "remainder" in state:
        high = param.detach().view(torch.int16).int() * 65536
        return (high + state["remainder"].to(param.device).int()).view(torch.float32)
    return state.get("master", param).detach().to(param.device, torch.float32)


class Oracle:
    """Follows an optimizer's groups, whatever is added to them or set in them."""

    def __init__(self, optimizer, max_norm=0.0):
        self.subject, self.max_norm = optimizer, max_norm
        self.copies, self.adam, self.norm = {}, None, None
        self._follow()

    def _follow(self):
        for index, group in enumerate(self.subject.param_groups):
            if self.adam is None or index == len(self.adam.param_groups):
                copies = [p.detach().to("cpu", torch.float64, copy=True) for p in group["params"]]
                self.copies.update(zip(group["params"], copies, strict=True))
                if self.adam is None:
                    self.adam = torch.optim.Adam([{"params": copies}])
                else:
                    self.adam.add_param_group({"params": copies})
            self.adam.param_groups[index].update(
                lr=float(group["lr"]),
                betas=group["betas"],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                decoupled_weight_decay=group.get("adam_w_mode", True),
            )

    def step(self, scale=1.0, gradient=gradient):
        """Call before the subject's step."""
        self._follow()
        for param, copy in self.copies.items():
            grad = gradient(param)
            copy.grad = None if grad is None else grad.to("cpu", torch.float64) / scale
        self.norm = torch.nn.utils.clip_grad_norm_(self.copies.values(), self.max_norm or float("inf"))
        if self.norm.isfinite():
            self.update()

    def update(self):
        self.adam.step()

    def adopt_weights(self, params):
        for param in params:
            self.copies[param].copy_(param.detach())

    def check(self):
        """Norm, moments, counts, masters and weights, to within what fp32 arithmetic explains."""
        last = self.subject.last_step
        assert bool(last.skipped) == (not self.norm.isfinite())
        if not last.skipped:
            close(last.grad_norm, self.norm)
        saved = self.subject.state_dict()["state"]
        for index, param in enumerate(self.copies):
            self.check_param(param, saved.get(index, {}))

    def check_param(self, param, state):
        expected = self.adam.state.get(self.copies[param])
        if expected and (state or param.numel()):  # no slice holds a parameter without elements
            assert float(state["step"]) == float(expected["step"])
            close(state["exp_avg"], expected["exp_avg"])
            close(state["exp_avg_sq"], expected["exp_avg_sq"])
        else:
            assert float(state.get("step", 0)) == 0
        close(master_of(param, state), self.copies[param])
        self.check_rounding(param, state)

    def check_rounding(self, param, state):
        master = master_of(param, state)
        half_ulp = torch.finfo(param.dtype).eps / 2 * master.abs().clamp(min=torch.finfo(param.dtype).tiny)
        assert ((param.float() - master).abs() <= half_ulp).all()


def close(actual, expected):
    """A few fp32 roundings, of the element or of its larger neighbors where terms cancel."""
    scale = float(expected.abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.to("cpu", torch.float64), expected.double(), rtol=2e-6, atol=1e-6 * scale
    )


def step_both(optimizer, oracle):
    oracle.step()
    optimizer.step()
    oracle.check()
