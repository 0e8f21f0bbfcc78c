"""The releases of transformers and TorchRec that oprack's tests have passed with."""

from importlib import metadata

TESTED = {"transformers": ("5.17.0", "5.27.1"), "torchrec": ("1.6.1", "1.8.0", "1.9.0")}


def describe_client(name: str) -> str:
    """Its installed version, and whether that is tested. The client is not imported."""
    version = next((wheel.version for wheel in metadata.distributions(name=name)), None)
    if version is None:
        return "none"
    if version.partition("+")[0] in TESTED[name]:
        return f"{version} (tested)"
    return f"{version} (not tested; the tested releases are {', '.join(TESTED[name])})"
