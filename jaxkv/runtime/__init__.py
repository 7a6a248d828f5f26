"""The devices at hand, and what jaxkv does differently on each."""
