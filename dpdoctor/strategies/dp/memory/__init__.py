"""Predicts what each GPU would hold if a DataParallel job were changed."""
