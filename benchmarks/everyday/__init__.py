"""A survey of everyday programs that are no model. None may run slower than in eager or with Inductor."""
