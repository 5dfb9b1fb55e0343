"""The kinds of target, one to a file."""

from tcri_lightning.core.discovery import import_all
from tcri_lightning.core.tasks.base import Loss, Task, kind_of, task_like, task_of

import_all(__name__)

__all__ = ["Loss", "Task", "kind_of", "task_like", "task_of"]
