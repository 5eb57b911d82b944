FROM python:3.11-slim AS build
RUN python -m venv /opt/kvgate
WORKDIR /src
# Dependencies come first, so that a change of code does not install them again.
COPY requirements/runtime.txt .
RUN /opt/kvgate/bin/pip install --no-cache-dir -r runtime.txt
COPY pyproject.toml README.md LICENSE ./
COPY proxy proxy
COPY loadtest/kvgate_loadtest loadtest/kvgate_loadtest
RUN /opt/kvgate/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home kvgate
COPY --from=build /opt/kvgate /opt/kvgate
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/kvgate
# Loopback would be out of reach from outside the container. The status page therefore needs a key:
# one of admin.api_keys, or else the token that start-up prints.
ENV PATH=/opt/kvgate/bin:$PATH \
    KVGATE_LISTEN__HOST=0.0.0.0 \
    KVGATE_ADMIN__HOST=0.0.0.0
EXPOSE 8080 8081
ENTRYPOINT ["kvgate"]
CMD ["serve"]
