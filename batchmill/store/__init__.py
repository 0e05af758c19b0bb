"""Everything that Batchmill keeps in Redis. The layout is private; `lua/prelude.lua` lists it."""
