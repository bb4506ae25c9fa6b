"""A managed pool as Kubernetes objects, beside those of `deploy/kubernetes`. It does no I/O."""
