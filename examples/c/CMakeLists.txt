# cmake -S . -B build \
#   -DCMAKE_PREFIX_PATH="$(python -c 'import oarlock_runtime; print(oarlock_runtime.get_prefix())')"
# cmake --build build && build/run_on_zeros model.oar
cmake_minimum_required(VERSION 3.20)
project(run_on_zeros LANGUAGES C)

find_package(oarlock CONFIG REQUIRED)

add_executable(run_on_zeros run_on_zeros.c)
target_link_libraries(run_on_zeros PRIVATE oarlock::runtime)

add_executable(generate generate.c)
target_link_libraries(generate PRIVATE oarlock::runtime)

add_executable(train train.c)
target_link_libraries(train PRIVATE oarlock::runtime)
