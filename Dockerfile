# For an NVIDIA GPU, build with --build-arg EXTRA=cuda12 (or cuda13). Those extras bring CUDA's libraries as
# wheels, so the same base serves, and the host needs only the driver and the NVIDIA Container Toolkit.
FROM python:3.14.8-slim-trixie
ARG EXTRA=server

COPY . /source
RUN pip install --no-cache-dir "/source[${EXTRA},privacy,s3]"

# A home, for the kernels that CuPy compiles.
RUN useradd --create-home --uid 10001 gradwire
USER 10001
WORKDIR /home/gradwire

EXPOSE 8750
ENTRYPOINT ["gradwire"]
CMD ["serve", "--host", "0.0.0.0"]
