"""Finds lost events one by one, and resends them.

Everything is read in the direction of the flow: the end of the log, then the lanes and the workers,
then the retry and dead-letter queues, and last the inbox and the other rows. An event that moves
meanwhile is seen twice, and is not missed.
"""
