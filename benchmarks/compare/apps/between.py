from benchmarks.compare.apps.counters import add
from fanline import Consumer

between = Consumer("between")
between.transactional("counted", source="shop")(add)
