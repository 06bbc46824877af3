"""The post service: posts, follows, devices and imports."""
