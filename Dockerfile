ARG PYTHON_IMAGE=python:3.13-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
# The dependencies come first, so that a change of code does not install them again.
COPY pyproject.toml constraints.txt ./
RUN python -m venv /opt/fanline \
 && python -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; print(*p['dependencies'], *p['optional-dependencies']['otel'], sep='\n')" > requirements.txt \
 && /opt/fanline/bin/pip install --quiet --constraint constraints.txt --requirement requirements.txt
COPY . .
RUN /opt/fanline/bin/pip install --quiet --no-deps .

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --user-group --home-dir /app --shell /usr/sbin/nologin fanline
COPY --from=build /opt/fanline /opt/fanline
ENV PATH=/opt/fanline/bin:$PATH PYTHONUNBUFFERED=1
# FANLINE_APP finds your own consumers here.
WORKDIR /app
# By number, or Kubernetes cannot tell that the user is not root.
USER 10001:10001
EXPOSE 8000 9464
ENTRYPOINT ["fanline"]
CMD ["--help"]
