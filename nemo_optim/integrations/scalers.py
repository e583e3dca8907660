"""The loss scalers that a trainer can drive."""

from torch.amp.grad_scaler import GradScaler


def check_scaler(scaler: object) -> None:
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be a GradScaler, ours or torch's, not {scaler!r}")
    if hasattr(scaler, "running_global_step"):  # hivemind's own too
        raise TypeError(
            f"{type(scaler).__name__} acts only inside running_global_step(), which this trainer never "
            "enters, as it accumulates by itself. Use nemo_optim.GradScaler"
        )
