"""A sweep through Hydra's submitit launcher, with a rank on each of two real nodes."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.training.small import small_arguments

STEPS = 200


def test_a_job_near_its_timeout_saves_and_requeues_and_a_failed_one_is_listed(cluster, checkout):
    launcher = ("hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2", "hydra.launcher.max_num_timeout=1")
    settings = small_arguments(
        "-m",
        *launcher,
        "hydra.launcher.timeout_min=9",  # Under 10, submitit takes any warning for a timeout.
        "exp_manager.resume_if_exists=false",
        "optim=distributed_fused_adam",
        "model.global_batch_size=8,6",
        f"trainer.max_steps={STEPS}",
    )

    def logs():
        return {path: path.read_text() for path in checkout.glob("runs/*/.submitit/*/*_0_log.*")}

    with ThreadPoolExecutor(1) as pool:
        sweep = pool.submit(cluster.run, sys.executable, "train.py", *settings, cwd=checkout)
        cluster.wait_for(lambda: sweep.done() or f"1/{STEPS}" in "".join(logs().values()))
        (log,) = (path for path, text in logs().items() if f"1/{STEPS}" in text)
        assert cluster.run("scancel", "--signal=USR2", log.parent.name).returncode == 0
        result = sweep.result()
    firsts = [line.split()[0] for line in log.read_text().splitlines() if line.strip()]
    story = [word for word in firsts if word in ("stopped", "resumed", "finished")]
    assert story == ["stopped", "resumed", "finished"], logs()
    assert "2 ranks over gloo" in log.read_text()
    (file,) = checkout.glob("runs/*/*/metrics.jsonl")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    *_, best, failed, cause = result.stdout.splitlines()
    assert best.split()[:3] == ["0", f"{rows[-1]['val_loss']:.4f}", "finished"]
    assert (failed.split()[:3], result.returncode) == (["1", "-", "failed"], 1)
    assert cause.startswith("job 1 failed: model.global_batch_size=6 is not a multiple")
