if(NOT CUPOOL_HAS_RMM)
  return()
endif()

cupool_add_objects(rmm_cases rmm.cpp)
cupool_use_rmm(rmm_cases)
set_target_properties(rmm_cases PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
cupool_add_test(rmm_simulated ONLY "~[runtime]" LIBRARIES rmm_cases core_rig_simulated)
cupool_add_test(rmm_gpu GPU LIBRARIES rmm_cases core_rig_gpu)
