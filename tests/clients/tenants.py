"""Django with a schema per tenant. Prints how many rows each thread read, and how many were another tenant's."""

import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.db import connection, models, transaction

url = urlsplit(sys.argv[1])
settings.configure(
    DATABASES={
        "default": {
            "ENGINE": "django_tenants.postgresql_backend",
            "NAME": url.path[1:],
            "USER": url.username,
            "PASSWORD": url.password,
            "HOST": url.hostname,
            "PORT": url.port,
            "TIME_ZONE": "Asia/Tokyo",
            "OPTIONS": {"assume_role": "tenant_reader"},
        }
    },
    INSTALLED_APPS=["django.contrib.contenttypes"],
)
django.setup()


class Item(models.Model):
    tenant = models.IntegerField()

    class Meta:
        app_label = "shop"
        db_table = "item"


def serve(tenant):
    connection.set_schema(f"t{tenant}")
    items = []
    for _ in range(10):
        items += Item.objects.all()
        items += Item.objects.iterator(chunk_size=2)
        with transaction.atomic():
            items += Item.objects.iterator(chunk_size=2)
    return len(items), sum(item.tenant != tenant for item in items)


with ThreadPoolExecutor(8) as threads:
    print(*set(threads.map(serve, range(8))))
input()
