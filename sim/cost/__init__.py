"""The clock: model shapes, hardware, KV capacity and step time."""
