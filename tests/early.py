"""Imported before Lightning is, this saves each process of the tests about four seconds."""

from tcri_lightning.lazy import import_quickly

import_quickly("tcri_lightning.algorithms", own_process=True)
