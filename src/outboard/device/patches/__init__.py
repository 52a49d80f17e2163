"""What `import rgpu` changes in PyTorch."""
