"""The ledger, and the policy by which tenants share a device."""
