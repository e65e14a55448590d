"""Plain functions with the names and argument order of EasyDeL's, on top of the other losses' arithmetic.

Nothing else in the project imports this package, except `trainer.losses` to make its names public.
"""
