import pytest


def meta(http, path):
    return http.ok(f"GET content/objects/{path}", meta="true")["file"]


def test_a_path_is_overwritten_in_place(http):
    first, second = http.store("a/b/é%23.md", b"one"), http.store("a/b/é%23.md", b"three")
    assert (second.status_code, second.json()["path"]) == (201, "a/b/é#.md")
    assert first.json()["file"]["uuid"] == second.json()["file"]["uuid"]
    assert http.get("content/objects/a/b/é%23.md").content == b"three"
    assert [each["name"] for each in http.ok("GET workspaceManagement/folders/list")["folders"]] == ["b", "a"]


def test_only_text_that_asks_for_it_is_indexed_and_only_after_the_delay(cargo, http):
    cargo.configure(indexing_delay=60)
    http.store("asked.md", indexMode="vectorStore")
    http.store("table.csv", indexMode="vectorStore")
    http.store("silent.md")
    assert not meta(http, "asked.md")["isIndexedInOpenAiVectorStore"]
    cargo.advance(60)
    files = [meta(http, path) for path in ("asked.md", "table.csv", "silent.md")]
    assert [file["isIndexedInOpenAiVectorStore"] for file in files] == [True, False, False]
    assert files[1]["openAiFileId"] is None


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [("a//b.md", b"x", "invalidPath"), ("a%2Fb.md", b"x", "invalidPath"), ("a.md", b"", "noBody")],
)
def test_a_bad_object_is_refused(http, path, content, reason):
    assert http.store(path, content).json()["reason"] == reason


def test_objects_page_by_cursor(http):
    for path in ("kb/1", "kb/2", "kb/3", "other"):
        http.store(path)
    first = http.ok("GET content/objects", prefix="kb/", limit=2)
    second = http.ok("GET content/objects", prefix="kb/", limit=2, cursor=first["nextCursor"])
    assert [each["path"] for each in first["objects"] + second["objects"]] == ["kb/1", "kb/2", "kb/3"]
    assert second["nextCursor"] is None


def test_a_path_follows_its_folder_and_folder_names_are_unique(http):
    file = http.store("old/a.md").json()["file"]
    http.ok(f"PUT workspaceManagement/folders/{file['folderUuid']}", {"name": "new"})
    assert meta(http, "new/a.md")["uuid"] == file["uuid"]
    again = {"name": "new", "emojiSlug": "x", "kind": "file"}
    assert http.refusal("POST workspaceManagement/folders", again) == "duplicateName"


def test_a_library_holds_the_files_in_its_folder(cargo, http):
    folder = http.ok("POST workspaceManagement/folders", {"name": "wiki", "emojiSlug": "x", "kind": "file"})[
        "folder"
    ]
    source = {
        "name": "Wiki",
        "extractorSlug": "x",
        "config": {},
        "connectorUuid": cargo.add_connector("notion")["uuid"],
    }
    uuid = http.ok("POST content/libraries/create", source | {"folderUuid": folder["uuid"]})["library"][
        "uuid"
    ]
    http.store("wiki/in.md")
    http.store("out.md")
    assert [file["name"] for file in http.ok("GET content/files/list", libraryUuid=uuid)["files"]] == [
        "in.md"
    ]
    assert http.refusal(f"DELETE content/libraries/{uuid}") == "libraryHasFiles"
