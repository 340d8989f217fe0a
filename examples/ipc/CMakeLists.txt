cupool_add_example(ipc_exporter SOURCES exporter.cu)
cupool_add_example(ipc_importer SOURCES importer.cu)
