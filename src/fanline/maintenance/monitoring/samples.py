from fanline.store.samples import Figures as Figures
from fanline.store.samples import Sample as Sample
from fanline.store.samples import rates_between as rates_between
