"""Implements the names that `import dpdoctor` exports."""
