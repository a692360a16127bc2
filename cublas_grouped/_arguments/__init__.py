"""Turns the arguments of a public function into a call, or raises before anything is launched."""
