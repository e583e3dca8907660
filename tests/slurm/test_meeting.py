"""How tasks find the first node and its store."""

from contextlib import ExitStack

import pytest

from nemo_optim.training.errors import ConfigError, TrainingError
from nemo_optim.training.launch.slurm import (
    Step,
    announcing,
    candidate_ports,
    expand_hosts,
    find_store,
    first_node_address,
    listen,
)

HERE = "127.0.0.1"


def step(name="7.0"):
    return Step(name, rank=0, local_rank=0, node=0, tasks=(1, 1))


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.delenv("MASTER_PORT", raising=False)


@pytest.mark.parametrize("hostlist", ["a", "gpu[008-011,7],b-1,c[9-10]", "r[1-2]n[01,03]", "x.y,z[5]"])
def test_host_lists_expand_as_slurm_expands_them(cluster, hostlist):
    assert (
        list(expand_hosts(hostlist)) == cluster.run("scontrol", "show", "hostnames", hostlist).stdout.split()
    )


def test_two_jobs_that_want_one_port_each_find_their_own_store():
    seen = {}
    for number in range(10001):
        second = step(f"{number}.0")
        if (first := seen.setdefault(candidate_ports(second)[0], second)) is not second:
            break
    assert first is not second
    with announcing(first, HERE, 111), announcing(second, HERE, 222):
        assert (find_store(first, HERE, 60), find_store(second, HERE, 60)) == (111, 222)


def test_a_chosen_port_that_another_job_holds_is_an_error_on_both_sides(monkeypatch):
    with listen(HERE, [0]) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    with ExitStack() as stack:
        stack.enter_context(announcing(step("8.0"), HERE, 111))
        with pytest.raises(TrainingError, match=r"cannot listen on 127\.0\.0\.1, port \d+: Address already"):
            stack.enter_context(announcing(step(), HERE, 222))
        with pytest.raises(TrainingError, match="no answer from the first node"):
            find_store(step(), HERE, 0.1)


def test_a_first_node_that_knows_itself_only_as_loopback_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "127.0.1.1,203.0.113.2")  # only parsed, never contacted
    with pytest.raises(ConfigError, match=r"203\.0\.113\.2 cannot reach\. Set MASTER_ADDR"):
        first_node_address(step())
    monkeypatch.setenv("MASTER_ADDR", "203.0.113.1")
    assert first_node_address(step()) == "203.0.113.1"
