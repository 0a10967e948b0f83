# What `cmake --install` and the Debian package hold. See docs/installing.md.
include(GNUInstallDirs)
set(share ${CMAKE_INSTALL_DATADIR}/vit_train)
set(manual ${CMAKE_INSTALL_DATAROOTDIR}/doc/vit-train)

# Libraries from conda or from a cluster's modules are found again where the build found them.
set_target_properties(vit_train PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS vit_train)
install(DIRECTORY ../configs DESTINATION ${share})
install(DIRECTORY ../machines DESTINATION ${share})
file(GLOB downloads CONFIGURE_DEPENDS ../scripts/download_*.sh)
install(PROGRAMS ${downloads} ../scripts/tokenize_text.py DESTINATION ${share}/scripts)
install(FILES ../scripts/conversations.py DESTINATION ${share}/scripts)
# A link, which Python follows to find the script's other module.
file(RELATIVE_PATH script ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/vit_train/scripts/tokenize_text.py)
file(CREATE_LINK ${script} ${CMAKE_CURRENT_BINARY_DIR}/tokenize_text.py SYMBOLIC)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tokenize_text.py TYPE BIN)
install(FILES ../README.md DESTINATION ${manual})
install(DIRECTORY ../docs DESTINATION ${manual})
configure_file(install_slurm.cmake.in install_slurm.cmake @ONLY)
install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/install_slurm.cmake)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME vit-train)
set(CPACK_PACKAGE_CONTACT "The vit_train project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Vision Transformer trainer with 1D, 2D, 2.5D and 3D tensor parallelism")
set(CPACK_PACKAGE_DESCRIPTION "One MPI program that trains and fine-tunes Vision Transformers on any layout of
ranks, with ready configs and SLURM scripts. NVIDIA's libraries are needed only
to train on a GPU.")
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR})
set(CPACK_STRIP_FILES ON)
set(CPACK_SET_DESTDIR ON)  # so that the SLURM scripts name /usr, and not the folder that the package is made in
set(CPACK_INSTALL_PREFIX /usr)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS
    OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)  # whatever the umask
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)  # the linked libraries, which NVIDIA's are not
set(CPACK_DEBIAN_PACKAGE_DEPENDS openmpi-bin)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "curl, ca-certificates")  # for the download script
include(CPack)
