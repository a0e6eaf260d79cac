"""The one round of a federation, whatever the kind of model and whatever the transport."""
