from drawn_model import *  # noqa: F403  (its fixtures)
