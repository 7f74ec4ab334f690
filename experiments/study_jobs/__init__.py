"""Jobs that only these studies run. A config finds them, as it does any module beside it."""
