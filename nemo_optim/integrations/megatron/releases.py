"""The megatron-core releases that the integration is tested with."""

OLDEST, NEWEST = "0.16", "0.21"


def check_release(version: str) -> None:
    oldest, found, newest = (tuple(map(int, each.split(".")[:2])) for each in (OLDEST, version, NEWEST))
    if not oldest <= found <= newest:
        raise ImportError(
            f"nemo-optim's Megatron integration is tested with megatron-core {OLDEST} to {NEWEST}, and this "
            f"is {version}. Install one of those releases, or use Megatron's own optimizer"
        )
