# An image for `pipe launch`. docs/guide/service.md says how to run it.
FROM python:3.12 AS build
COPY . /source
RUN python -m venv /opt/pipe && /opt/pipe/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
COPY --from=build /opt/pipe /opt/pipe
RUN useradd --create-home pipe && install --directory --owner pipe /cache
USER pipe
ENV PATH=/opt/pipe/bin:$PATH XDG_CACHE_HOME=/cache
VOLUME /cache
EXPOSE 8080
ENTRYPOINT ["pipe"]
CMD ["--help"]
