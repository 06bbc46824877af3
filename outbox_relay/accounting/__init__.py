"""Finds lost events one by one, and resends them.

`owed` reads a consumer's unfinished events, `observing` asks its queues and workers, `locating`
decides from both where an event is, and `losses` resends those that are nowhere. `check` does that
all the time.

Everything is read in the direction of the flow: the end of the log, then the lanes and the workers,
then the retry and dead-letter queues, and last the inbox and the other rows. An event that moves
meanwhile is seen twice, and is not missed.
"""
