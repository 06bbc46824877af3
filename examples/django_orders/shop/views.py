from django.db import connection, transaction
from django.forms import modelform_factory
from django.http import HttpRequest, JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST
from fanline import emit

from .events import OrderPlaced
from .models import Order

OrderForm = modelform_factory(Order, fields=["email", "total", "currency"])


@require_POST
def place_order(request: HttpRequest) -> JsonResponse:
    form = OrderForm(request.POST)
    if not form.is_valid():
        return JsonResponse(form.errors, status=400)
    with transaction.atomic():  # The order and its event commit together, or neither does.
        order = form.save()
        placed = OrderPlaced(order.pk, order.email, order.total, order.currency)
        emit(connection, "order.placed", placed)
    return JsonResponse({"id": order.pk}, status=201)


urlpatterns = [path("orders", place_order)]
