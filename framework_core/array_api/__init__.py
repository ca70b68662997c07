"""The functions of the Array API standard. Users import them from `framework_core`."""
