from django.db import models


class Order(models.Model):
    email = models.EmailField()
    total = models.DecimalField(max_digits=10, decimal_places=2)
    currency = models.CharField(max_length=3)


class Rate(models.Model):
    currency = models.CharField(max_length=3, primary_key=True)
    euros = models.DecimalField(max_digits=12, decimal_places=6)


class Invoice(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT)
    euros = models.DecimalField(max_digits=16, decimal_places=2)
