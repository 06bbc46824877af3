"""The devices that push notifications go to."""
