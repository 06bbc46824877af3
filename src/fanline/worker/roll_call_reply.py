from fanline.store.workers import LaneReport

__all__ = ["LaneReport"]
