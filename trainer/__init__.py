"""Config-driven training for JAX."""

from trainer.runtime import avoid_cpu_miscompilation

avoid_cpu_miscompilation()
