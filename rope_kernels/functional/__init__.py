"""One-call functions, which infer the geometry and keep their prepared ops."""
