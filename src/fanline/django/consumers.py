"""All consumers of the project: those of its apps, and one for each queue of its tasks."""

from fanline.django.project import consumers

# An entry of FANLINE_APP has its consumers among its globals.
globals().update({f"consumer_{number}": each for number, each in enumerate(consumers())})
