"""The devices that push notifications go to."""

from fanline.producers.devices.fields import CheckedDevice, check_device

__all__ = ["CheckedDevice", "check_device"]
