"""Exports from several trainers to a cluster while its parts are killed, frozen and cut off, its
clocks jump, its runs are launched again and its database is restored from a backup. It begins as a
cluster of the latest release, whose processes are left running beside the new ones for a while.

Steps repeat between launches, so a snapshot goes by its serial number, which is its job's name.
"""

import random

SERIALS_PER_LIFE = 10_000
"""Each process of a trainer has a range of serial numbers to itself."""


def loss(serial):
    return random.Random(serial).random()
