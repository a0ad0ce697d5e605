"""What `import dpdoctor` offers."""
