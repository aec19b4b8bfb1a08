"""Chat templates: applying one, and telling its markers from a message's text."""
