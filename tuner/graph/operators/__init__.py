"""The operators that readers emit. Each is a frozen class with a type rule and a lowering."""
