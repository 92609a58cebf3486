"""Membership, bootstrap, peers and the cluster's clock."""
