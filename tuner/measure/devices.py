"""From the text of `--device` to devices."""

from collections.abc import Sequence

from db.location import hide_passwords
from search_spaces.target import Target
from tuner.errors import InputError
from tuner.measure.device import Device
from tuner.measure.local.device import LocalDevice
from tuner.measure.options import DeviceOptions, is_remote


def open_devices(texts: Sequence[str], target: Target, options: DeviceOptions) -> list[Device]:
    """Each named device once, or the target's default. No worker starts until one is used."""
    texts = list(dict.fromkeys(text.strip() for text in texts))
    if options.name is not None and not options.name.strip():
        raise InputError("--device-name is empty; give a name such as lab-pi5")
    if target.accelerator is not None:
        from tuner.measure.accelerator.devices import open_accelerator_devices

        return open_accelerator_devices(texts, target.key, target.accelerator, options)
    if options.driver is not None:
        raise InputError("--driver is for an accelerator; give its description with --target")
    remote = [text for text in texts if is_remote(text)]
    for text in texts:
        if text not in remote and text.lower() != "local":
            raise InputError(
                f"--device {hide_passwords(text)!r} cannot run {target.key}; "
                "give local, rpc://HOST:PORT or tracker://HOST:PORT/KEY"
            )
    if not remote:
        return [LocalDevice(options.limits, options.name)]
    if len(remote) < len(texts):
        raise InputError("--device local cannot measure beside remote devices; leave one kind out")
    from tuner.measure.remote.devices import open_remote_cpus

    return open_remote_cpus(remote, options)


def device_name(text: str | None, target: Target) -> str:
    """The name under which the device's results for the target are stored."""
    devices = open_devices([] if text is None else [text], target, DeviceOptions())
    for device in devices:
        device.close()
    return devices[0].name
