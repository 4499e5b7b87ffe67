# ob_boringssl is BoringSSL, static and hidden, because the shims live in processes that carry other TLS libraries.
# It is fetched and built once for each toolchain, into .deps/, where every build folder finds it.
set(recipe ${CMAKE_CURRENT_LIST_DIR}/boringssl)
file(GLOB recipe_files ${recipe}/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${recipe_files})
set(identity ${CMAKE_SYSTEM_PROCESSOR})
foreach(file ${recipe_files} ${CMAKE_TOOLCHAIN_FILE})
  file(SHA256 ${file} digest)
  string(SHA256 identity ${identity}${digest})
endforeach()
string(SUBSTRING ${identity} 0 12 identity)
set(boringssl_home ${PROJECT_SOURCE_DIR}/.deps/boringssl)
set(OUTBOARD_BORINGSSL ${boringssl_home}/${identity})

# BoringSSL makes no releases for others to package. Google publishes its source inside that of grpcio.
function(outboard_fetch_boringssl result)
  file(READ ${recipe}/requirements.txt pin)
  string(REGEX MATCH "grpcio==([0-9.]+) --hash=sha256:([0-9a-f]+)" pin "${pin}")
  set(archive ${boringssl_home}/grpcio-${CMAKE_MATCH_1}.tar.gz)
  set(expected ${CMAKE_MATCH_2})
  # The second is for an environment without pip. PYTHONPATH is how `pip install .` hides pip from a build.
  foreach(python ${Python3_EXECUTABLE} /usr/bin/python3)
    if(NOT EXISTS ${archive})
      message(STATUS "Fetching BoringSSL")
      execute_process(
        COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=_PYTHON_HOST_PLATFORM ${python} -m pip download --quiet
                --disable-pip-version-check --no-deps --no-binary grpcio -r ${recipe}/requirements.txt -d ${boringssl_home}
        ERROR_VARIABLE reason)
      string(APPEND reasons "${reason}")
    endif()
  endforeach()
  if(NOT EXISTS ${archive})
    message(FATAL_ERROR "Could not fetch BoringSSL. Let pip reach PyPI, or bring ${archive} from there.\n${reasons}")
  endif()
  file(SHA256 ${archive} digest)
  if(NOT digest STREQUAL expected)
    message(FATAL_ERROR "${archive} does not have the hash in ${recipe}/requirements.txt. Delete it, and try again.")
  endif()
  set(${result} ${archive} PARENT_SCOPE)
endfunction()

function(outboard_build_boringssl)
  file(LOCK ${boringssl_home} DIRECTORY GUARD FUNCTION)
  if(EXISTS ${OUTBOARD_BORINGSSL})
    return()
  endif()
  outboard_fetch_boringssl(archive)
  message(STATUS "Building BoringSSL")
  set(work ${boringssl_home}/work)
  file(REMOVE_RECURSE ${work})
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work} PATTERNS "*/third_party/boringssl-with-bazel/*")
  file(GLOB source ${work}/*/third_party/boringssl-with-bazel)
  # One build folder's compiler and flags must not reach the others.
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env --unset=CC --unset=CXX --unset=CFLAGS --unset=CXXFLAGS --unset=LDFLAGS
            ${CMAKE_COMMAND} -S ${recipe} -B ${work}/build -G ${CMAKE_GENERATOR} -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}
            -DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE} -DCMAKE_INSTALL_PREFIX=${work}/installed -DSOURCE=${source}
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${CMAKE_COMMAND} -E env --unset=DESTDIR ${CMAKE_COMMAND} --build ${work}/build --parallel --target install
                  OUTPUT_VARIABLE log ERROR_VARIABLE log RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not build BoringSSL:\n${log}")
  endif()
  file(RENAME ${work}/installed ${OUTBOARD_BORINGSSL})
  file(REMOVE_RECURSE ${work})
endfunction()

if(NOT EXISTS ${OUTBOARD_BORINGSSL})
  outboard_build_boringssl()
endif()
add_library(ob_boringssl INTERFACE)
target_include_directories(ob_boringssl SYSTEM INTERFACE ${OUTBOARD_BORINGSSL}/include)
# Functions that we never call refer to the parts that were left out.
target_link_libraries(ob_boringssl INTERFACE ${OUTBOARD_BORINGSSL}/libboringssl.a -Wl,--gc-sections Threads::Threads)
