"""Snapshots in a folder, with no server between."""

from offramp.snapshot import take
from offramp.snapshot.format.description import Captured
from offramp.snapshot.in_place import InPlace
from offramp.snapshot.weights.inventory import Inventory


def save(folder, model, inputs, options):
    """A snapshot that asks for no proof, as those of the first releases."""
    inventory = Inventory.of(model)
    request = take.Request(Captured(), inputs, options)
    return InPlace(request, inventory, take.list_weights(inventory, None)).save(folder)
