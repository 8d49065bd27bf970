"""`plan`: the cheapest deployment that meets an SLO, and how sure that is."""
