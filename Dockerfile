# The prediction server, without JAX or TFDS. docs/deployment.md says how to run it.
FROM python:3.14-slim AS build
WORKDIR /source
COPY requirements-inference.txt .
RUN python -m venv /opt/mcan \
    && /opt/mcan/bin/pip install --no-cache-dir --no-compile -r requirements-inference.txt
COPY . .
RUN /opt/mcan/bin/pip install --no-cache-dir --no-deps .

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 mcan
COPY --from=build /opt/mcan /opt/mcan
ENV PATH=/opt/mcan/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/mcan
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000), timeout=5)"]
ENTRYPOINT ["mcan", "--mode=serve", "--host=0.0.0.0"]
