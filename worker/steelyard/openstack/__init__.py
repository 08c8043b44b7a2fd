"""OpenStack's config files, request specs and flavors, for `import` and the nova-scheduler replacement."""
